"""This weight transfer backend runs inside vLLM's workers, and gets its tensors from weight_receiver."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from weight_receiver import Receiver


class Extension:
    """This class is empty. Naming it as the worker extension makes vLLM's workers import this module."""


@dataclass
class Update(WeightTransferUpdateInfo):
    """Carries one message of weight_receiver in the body of /update_weights."""

    message: dict[str, Any]


class Backend(WeightTransferEngine):
    """Loads the tensors that a Receiver assembles into the worker's model."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = Update

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        layout = self.parallel_config
        self._receiver = Receiver(layout.data_parallel_index * layout.world_size + layout.rank, self.device)

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Do nothing, since the receiver joins its process group on a message of its own."""

    def start_weight_update(self) -> None:
        """Return the weights from the kernels' layout to that of the files, so that they can be loaded."""
        start_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        """Load the tensors that this message completes."""
        if tensors := self._receiver.receive(update_info.message):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        """Convert the loaded weights to the layout that the kernels need."""
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Do nothing, since the receiver frees its buffers after each update."""


WeightTransferEngineFactory.register_engine("rlcore", Backend)
