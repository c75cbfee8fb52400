"""Implements the `rlcore` command."""

import argparse
import dataclasses
import json
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence

import rlcore
from rlcore.contracts import KINDS, members_of
from rlcore.errors import RunError, UsageError
from rlcore.hookspecs import Command
from rlcore.registry import Registry
from rlcore.registry.targets import load_target
from rlcore.runtime.garbage import uncollected
from rlcore.runtime.redaction import scrubbed


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names. Return 0 on success, 2 for a usage error and 1 for any other failure."""
    words = sys.argv[1:] if argv is None else list(argv)
    offered = {command.name: command for plugin in Registry().plugins for command in plugin.commands}
    parser, own = _parser(offered.values())
    if words and words[0] in offered.keys() - own:
        return _exit_status(lambda: load_target(offered[words[0]].target)(words[1:]))
    if words[:1] == ["from-verl"]:
        parser.error("from-verl comes with the plugin rlcore-algos. Install that.")
    args, rest = parser.parse_known_args(words)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        remedy = ". Write a setting as key=value, without dashes." if hasattr(args, "overrides") else ""
        parser.error(f"unrecognized arguments: {scrubbed(' '.join(rest))}{remedy}")
    args.overrides = getattr(args, "overrides", []) + rest  # argparse leaves over the settings that follow a flag
    return _exit_status(lambda: args.command(args))


def _exit_status(work: Callable[[], object]) -> int:
    try:
        status = work()
    except (UsageError, RunError) as error:
        print(scrubbed(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    except Exception:
        print(scrubbed(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return status if isinstance(status, int) else 0


def _parser(offered: Iterable[Command]) -> tuple[argparse.ArgumentParser, set[str]]:
    """Return the parser and the names of the core's own commands, which a plugin cannot replace."""
    parser = argparse.ArgumentParser(prog="rlcore", description=rlcore.__doc__)
    parser.add_argument("--version", action="version", version=f"rlcore {rlcore.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary in (
        ("run", _run, "train a model"),
        ("eval", _eval, "validate a model"),
        ("check", _check, "find what would stop a run, without loading weights"),
    ):
        sub = commands.add_parser(name, help=summary, description=summary)
        also = "; or a run or a checkpoint, to score its weights with its settings" if name == "eval" else ""
        sub.add_argument("recipe", help=f"a YAML file, or a name that `rlcore plugins` lists, such as grpo{also}")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in optim.lr=1e-6")
        sub.set_defaults(command=command)
    sub.add_argument("--device-gib", type=_positive, metavar="N", help="plan for accelerators of this memory, as 80")
    sub = commands.add_parser("report", help="write a page of curves, times and episodes")
    sub.add_argument("runs", nargs="+", metavar="RUN")
    sub.add_argument("--out", metavar="FILE", help="default: report.html, in the run's folder if there is one run")
    sub.add_argument("--watch", type=_positive, metavar="SECONDS", help="keep it up to date, until Ctrl-C")
    sub.set_defaults(command=_report)
    sub = commands.add_parser("new-plugin", help="write a working plugin package, with its test")
    sub.add_argument("kind", metavar="KIND", help="loss, advantage, reward, agent or tool")
    sub.add_argument("name", metavar="NAME", help="of the component, and of the new folder")
    sub.set_defaults(command=_new_plugin)
    sub = commands.add_parser("plugins", help="list the installed plugins and their components")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--capabilities", action="store_true", help="list what each kind of component may declare")
    sub.set_defaults(command=_plugins)
    sub = commands.add_parser("doctor", help="check the installation and the devices, or a cluster")
    sub.add_argument("--cluster", action="store_true", help="check the workers of torchrun or of launcher=ray")
    sub.add_argument("--time-limit", type=_positive, metavar="SECONDS", help="for each check of --cluster; default: 60")
    sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="for --cluster: the run's keys")
    sub.set_defaults(command=_doctor)
    sub = commands.add_parser("inspect", help="show what a checkpoint holds, and verify it")
    sub.add_argument("source", metavar="CHECKPOINT_OR_RUN")
    sub.set_defaults(command=_inspect)
    sub = commands.add_parser("export", help="write a checkpoint as a Hugging Face folder")
    sub.add_argument("source", metavar="CHECKPOINT_OR_RUN")
    sub.add_argument("out", metavar="OUT", help="a new folder")
    sub.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: the run's compute dtype")
    sub.add_argument("--merge", action="store_true", help="add a LoRA adapter into its base model")
    sub.add_argument("--base", metavar="MODEL", help="for --merge, if the base has moved")
    sub.add_argument("--role", default="policy", help="which of the checkpoint's models")
    sub.add_argument("--shard-gb", type=float, default=2.0, help="the size of a file")
    sub.add_argument("--verify", metavar="MODEL", help="then compare every tensor with this model's")
    sub.add_argument("--push", metavar="REPO", help="then upload to the Hugging Face hub")
    sub.add_argument("--private", action="store_true", help="for --push")
    sub.set_defaults(command=_export)
    own = set(commands.choices)
    for each in offered:
        if each.name not in own:
            commands.add_parser(each.name, help=each.summary)
    return parser, own


def _run(args: argparse.Namespace) -> None:
    if model := rlcore.run(args.recipe, args.overrides).model_path:
        print(f"The trained model is in {model}")


def _eval(args: argparse.Namespace) -> None:
    if folder := rlcore.evaluate(args.recipe, args.overrides).output_dir:
        print(f"The metrics and samples are in {folder}")


def _check(args: argparse.Namespace) -> None:
    with uncollected():
        from rlcore.cli.checking import check

        check(args.recipe, args.overrides, args.device_gib)


def _report(args: argparse.Namespace) -> None:
    from rlcore.cli.report import report

    report(args.runs, args.out, args.watch)


def _new_plugin(args: argparse.Namespace) -> None:
    from rlcore.cli.scaffold import new_plugin

    new_plugin(args.kind, args.name)


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _doctor(args: argparse.Namespace) -> None:
    if args.cluster:
        with uncollected():
            from rlcore.cli.cluster.command import check_cluster

        check_cluster(args.overrides, args.time_limit or 60)
    elif args.overrides or args.time_limit:
        raise UsageError("Keys and --time-limit are for --cluster. Add that, or leave them out.")
    else:
        from rlcore.cli.doctor import doctor

        doctor()


def _inspect(args: argparse.Namespace) -> None:
    from rlcore.cli.inspecting import inspect

    inspect(args.source)


def _export(args: argparse.Namespace) -> None:
    from rlcore.checkpoints import exporting, hub

    if args.private and not args.push:
        raise UsageError("--private is for --push. Add that, or leave it out.")
    out = exporting.export(args.source, args.out, args.dtype, args.merge, args.base, args.role, args.shard_gb)
    print(f"The model is in {out}")
    if args.verify:
        print(f"All {exporting.compare(out, args.verify)} tensors equal those of {args.verify}")
    if args.push:
        print(f"It is uploaded to {hub.push(out, args.push, args.private)}")


def _plugins(args: argparse.Namespace) -> None:
    registry = Registry()
    if args.capabilities:
        _print_capabilities()
    elif args.json:
        print(json.dumps([dataclasses.asdict(plugin) for plugin in registry.plugins], indent=2))
    else:
        _print_plugins(registry)
    if conflicts := registry.conflicts():
        raise UsageError("\n".join(conflicts.values()))


def _print_plugins(registry: Registry) -> None:
    for plugin in registry.plugins:
        print(plugin.package, plugin.version)
        if plugin.error:
            print(f"  failed to load: {plugin.error}")
        for kind, components in plugin.components.items():
            print(f"  {kind:<11}{', '.join(component.name for component in components)}")
        if plugin.recipes:
            print(f"  {'recipe':<11}{', '.join(sorted(plugin.recipes))}")
        if plugin.commands:
            print(f"  {'command':<11}{', '.join(command.name for command in plugin.commands)}")


def _print_capabilities() -> None:
    for name, kind in KINDS.items():
        print(f"{name}: {', '.join(members_of(kind.contract))}")
        for attribute, members in (("supports", kind.capabilities), ("needs", kind.needs)):
            for member in members:
                methods = f" It brings {', '.join(members_of(member.protocol))}." if member.protocol else ""
                print(f"  {attribute} {member.value}: {member.meaning}{methods}")
