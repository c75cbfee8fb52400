"""The sweep's outcomes, and the part of docs/models.md that lists them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import transformers

HEADING = "## Model types"
# The title of each kind of outcome, and its words in the counts.
KINDS = {
    "fast": ("Fast path", "take the fast path"),
    "padded": ("Padded path", "take the padded path"),
    "unknown": ("Path not reported", "pass on a path that `check` does not report"),
    "refused": ("Refused by `rlcore check`", "are refused"),
    "failed": ("Failed", "fail"),
    "unbuilt": ("Could not be built small", "could not be built small"),
}
# Messages name keys, tensors and exceptions, which a table of many types does without.
SUMMARIES = {
    r"^model\.path cannot be trained as .*?, because ": "",
    r".* lacks \d+ of its weights.*": "its files hold weights in a form that could not be saved again",
    r"^model\.path(: the model)? ": "it ",
    r" \(\w+Error: .*": " on text",
}


@dataclass
class Outcome:
    kind: str  # one of KINDS
    reason: str = ""
    lora_refusal: str = ""  # if the type passes, and `check` refuses only LoRA


def counts(outcomes):
    found = Counter(outcome.kind for outcome in outcomes.values())
    return ", ".join(f"{found[kind]} {words}" for kind, (_, words) in KINDS.items() if found[kind])


def rewrite(page, outcomes):
    """Keeps what is above the heading."""
    lines = page.read_text().splitlines() if page.exists() else []
    kept = lines[: lines.index(HEADING)] if HEADING in lines else [*lines, ""]
    method = (
        f"`make sweep` gives a tiny random model of each of the {len(outcomes)} causal and image-text types in "
        f"transformers {transformers.__version__} a GRPO step on text, a save, and a LoRA step with a merge, "
        f"in fp32 on a CPU: {counts(outcomes)}."
    )
    written = [HEADING, "", method]
    for kind, (title, _) in KINDS.items():
        written += _section(title, {name: each.reason for name, each in outcomes.items() if each.kind == kind})
    without_lora = {name: each.lora_refusal for name, each in outcomes.items() if each.lora_refusal}
    written += _section("Refused with LoRA only", without_lora)
    page.write_text("\n".join([*kept, *written]) + "\n")


def _section(title, reasons):
    if not reasons:
        return []
    groups = defaultdict(list)
    for name, reason in sorted(reasons.items()):
        # Types share a row when their reasons differ only in the type's name.
        for pattern, summary in SUMMARIES.items():
            reason = re.sub(pattern, summary, reason)
        words = ["TYPE" if word == name else word for word in reason.split()]
        groups[" ".join(words).replace("|", r"\|")].append(f"`{name}`")
    if list(groups) == [""]:
        return ["", f"### {title}", "", ", ".join(groups[""])]
    rows = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(groups.items(), key=lambda g: -len(g[1]))]
    return ["", f"### {title}", "", "| Reason | Types |", "| --- | --- |", *rows]
