"""This plugin adds Ascend NPUs as a device."""

import rlcore


@rlcore.hookimpl
def rlcore_devices() -> list[rlcore.Component]:
    """Register `device=npu`."""
    return [rlcore.Component("npu", "rlcore_ascend.device:Npu")]
