"""The `rlcore` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

import rlcore
from rlcore.errors import RunError, UsageError
from rlcore.recipes import shipped_recipes
from rlcore.registry import Registry


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.command(args)
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlcore", description=rlcore.__doc__)
    parser.add_argument("--version", action="version", version=f"rlcore {rlcore.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary in (("run", _run, "train a model"), ("eval", _eval, "validate a model")):
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("recipe", help=f"a YAML file, or one of: {', '.join(shipped_recipes())}")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in optim.lr=1e-6")
        sub.set_defaults(command=command)
    sub = commands.add_parser("plugins", help="list the installed plugins and their components")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.set_defaults(command=_plugins)
    return parser


def _run(args: argparse.Namespace) -> None:
    print(f"The trained model is in {rlcore.run(args.recipe, args.overrides).model_path}")


def _eval(args: argparse.Namespace) -> None:
    print(f"The metrics and samples are in {rlcore.evaluate(args.recipe, args.overrides).output_dir}")


def _plugins(args: argparse.Namespace) -> None:
    registry = Registry()
    if args.json:
        print(json.dumps([dataclasses.asdict(plugin) for plugin in registry.plugins], indent=2))
    else:
        for plugin in registry.plugins:
            print(plugin.package, plugin.version)
            if plugin.error:
                print(f"  failed to load: {plugin.error}")
            for kind, components in plugin.components.items():
                print(f"  {kind:<11}{', '.join(component.name for component in components)}")
    if conflicts := registry.conflicts():
        raise UsageError("\n".join(conflicts.values()))
