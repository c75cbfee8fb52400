"""rlcore's device for Ascend NPUs."""

import rlcore


@rlcore.hookimpl
def rlcore_devices() -> list[rlcore.Component]:
    return [rlcore.Component("npu", "rlcore_ascend.device:Npu")]
