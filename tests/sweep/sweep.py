"""Trains, saves and merges a tiny model of every type in transformers. A whole run rewrites docs/models.md's table."""

import os

# Before the libraries load: some default configs fetch others from the hub, and threads do not survive a fork.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(TOKENIZERS_PARALLELISM="false")

import argparse
import gc
import multiprocessing
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import stages
from table import Outcome, counts, rewrite
from tiny_types import NotBuilt, model_types, one_line, write_tiny

import rlcore.trainer.run  # noqa: F401 (loaded once, for all children)
from rlcore.model.tiny import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs/models.md"
TIME_LIMIT_S = 180
MEMORY_LIMIT = 6 * 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="all if none is given")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="types that run side by side")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps and reuses models/, and keeps failures/")
    args = parser.parse_args()
    if unknown := set(args.types) - set(model_types()):
        parser.error(f"transformers has no causal or image-text type {', '.join(sorted(unknown))}")
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="sweep-") as scratch:
        home = (args.keep or Path(scratch)).resolve()
        for name, outcome in run_all(args.types or model_types(), home, args.workers):
            outcomes[name] = outcome
            lora = f" (LoRA is refused: {outcome.lora_refusal})" if outcome.lora_refusal else ""
            print(f"{name:28} {outcome.kind:8} {outcome.reason}{lora}".rstrip(), flush=True)
    print(f"Of {len(outcomes)} types, {counts(outcomes)}.")
    if not args.types:
        rewrite(PAGE, outcomes)
    return int(any(outcome.kind == "failed" for outcome in outcomes.values()))


def run_all(names, home, workers):
    """Yields each type and its outcome. A forked child for each shares the imports and contains a crash."""
    gc.freeze()  # or each child's collector would copy every imported object
    context = multiprocessing.get_context("fork")
    waiting = list(dict.fromkeys(names))
    running = {}
    while waiting or running:
        while waiting and len(running) < workers:
            name = waiting.pop(0)
            folder = home / "failures" / name
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(name, home / "models" / name, folder, sender))
            child.start()
            running[child.sentinel] = (name, folder, child, receiver)
        for sentinel in wait(running):
            name, folder, child, receiver = running.pop(sentinel)
            child.join()
            outcome = _last_word(receiver, child.exitcode)
            if outcome.kind != "failed":
                shutil.rmtree(folder)
            yield name, outcome
    gc.unfreeze()  # or Triton reports leaks at exit


def _last_word(receiver, status):
    """A child sends the name of each stage as it begins, and then its outcome."""
    message = "start"
    while receiver.poll():
        try:
            message = receiver.recv()
        except EOFError:
            break
    if isinstance(message, Outcome):
        return message
    cause = f"no result in {TIME_LIMIT_S} s" if status == -signal.SIGALRM else f"the process ended with status {status}"
    return Outcome("failed", f"{message}: {cause}")


def _child(name, model, folder, sender):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    signal.alarm(TIME_LIMIT_S)
    with (folder / "output.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    begun = []

    def begin(stage):
        begun.append(stage)
        sender.send(stage)

    try:
        outcome = _try_type(name, model, folder, begin)
    except Exception as error:
        (folder / "traceback.txt").write_text(traceback.format_exc())
        cause = one_line(error).replace(f"{model.parents[1]}/", "")
        outcome = Outcome("failed", f"{begun[-1]}: {cause}")
    sender.send(outcome)


def _try_type(name, model, folder, begin):
    begin("build")
    if not model.exists():
        try:
            write_tiny(name, folder / "built")
        except NotBuilt as error:
            return Outcome("unbuilt", str(error))
        model.parent.mkdir(exist_ok=True)
        (folder / "built").rename(model)

    full = folder / "full"
    begin("check")
    reason, printed = stages.refusal(model, full)
    # Otherwise a fault that makes `check` refuse everything would pass the sweep.
    assert not (reason and name in ARCHITECTURES), f"a type that the tests train is refused: {reason}"
    if reason:
        return Outcome("refused", reason)
    outcome = Outcome(*stages.path_in(printed))
    begin("step")
    stages.train(model, full, {})
    begin("episodes")
    stages.compare_episodes(model, full)
    begin("save")
    stages.compare_saved(model, full / "model")
    begin("export")
    stages.compare_export(model, full)

    lora = folder / "lora"
    begin("LoRA check")
    reason, _ = stages.refusal(model, lora, stages.LORA)
    if reason:
        outcome.lora_refusal = reason
        return outcome
    begin("LoRA step")
    stages.train(model, lora, stages.LORA)
    begin("peft")
    logits, effect = stages.adapted_logits(model, lora)
    begin("merge")
    stages.compare_merge(model, lora, logits, effect)
    return outcome


if __name__ == "__main__":
    sys.exit(main())
