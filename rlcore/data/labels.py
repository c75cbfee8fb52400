"""Refuses supervised rows that are marked as bad examples, since the model would imitate them like any other."""

from typing import Any

from rlcore.config import DataConfig
from rlcore.data.columns import Columns
from rlcore.data.datasets import Dataset
from rlcore.data.message_keys import TRAINING_FLAGS, verdict
from rlcore.errors import UsageError

# A row's `loss` is more often a measurement than a flag, and `masked` has the opposite sense.
_FLAG_COLUMNS = set(TRAINING_FLAGS) - {"loss", "masked"}


def refuse_bad_examples(dataset: Dataset, columns: Columns, data: DataConfig) -> None:
    """Refuse the first row whose label, kto_tag, loss_mask or similar column says that it is not to be imitated."""
    for name in dataset.rows[0]:
        spelling = str(name).strip().lower()
        if spelling not in _FLAG_COLUMNS or name in columns.names or name in data.ignore_columns:
            continue
        if spelling == "label" and not columns.prompt:
            raise UsageError(
                f"{dataset.name} has a text and a {name}. Set data.prompt_key={columns.answer} and "
                f"data.answer_key={name} to train on the {name}, or data.ignore_columns=[{name}] to train on the text."
            )
        values = [row[name] for row in dataset.rows]
        if spelling == "label" and any(value is not None and verdict(value) is None for value in values):
            continue  # The labels are classes, such as 0 to 4.
        if bad := [index for index, value in enumerate(values) if _is_bad(value)]:
            raise UsageError(
                f"{dataset.origins[bad[0]]}: its {name} is {values[bad[0]]!s:.60}, and the model would learn to "
                f"imitate it all the same. Remove the rows with that {name}, or set data.ignore_columns=[{name}]."
            )


def _is_bad(value: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    return any(verdict(each) is False for each in (value if isinstance(value, list) else [value]))
