"""`rlcore inspect` shows what a checkpoint holds, and whether its files are intact."""

from rlcore.checkpoints.locating import checkpoints_at
from rlcore.checkpoints.manifest import FORMAT_VERSION, Damaged, Manifest, faults
from rlcore.errors import UsageError


def inspect(location: str) -> None:
    """Describe the newest checkpoint at `location`, and raise Damaged unless every file matches its checksum."""
    if not (found := checkpoints_at(location)):
        raise UsageError(f"{location} holds no checkpoint. Give a checkpoint, or a run that had trainer.save_freq.")
    manifest = Manifest.read(found[0])
    lines = {
        "checkpoint": found[0],
        "step": f"{manifest.step} of {manifest.total_steps}, saved {manifest.created}",
        "format": f"{manifest.format}, version {FORMAT_VERSION}",
        "contents": ", ".join(manifest.contents),
        "model": manifest.config["model.path"],
        "LoRA rank": manifest.config["model.lora_rank"],
        **{
            name: f"{role.workers} workers, {role.data_parallel_size} data-parallel, computing in {role.dtype}"
            for name, role in manifest.roles.items()
        },
        "data": manifest.data,
        "metrics": ", ".join(
            f"{k} {v:.4g}" for k, v in manifest.metrics.items() if k.endswith(("loss", "reward/mean"))
        ),
        "versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
        "files": f"{len(manifest.files)}, {sum(digest.bytes for digest in manifest.files.values()):,} bytes",
        "earlier": ", ".join(folder.name for folder in found[1:]),
    }
    print("\n".join(f"{name:<12}{value}" for name, value in lines.items() if value), flush=True)
    if wrong := faults(found[0], manifest.files):
        raise Damaged("\n".join([*wrong, "Restore those files, or use an earlier checkpoint."]))
    print("Every file matches its checksum.")
