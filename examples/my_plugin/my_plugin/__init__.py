import rlcore


@rlcore.hookimpl
def rlcore_losses() -> list[rlcore.Component]:
    return [rlcore.Component("scaled", "my_plugin.loss:Scaled")]  # imported only when chosen
