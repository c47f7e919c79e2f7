"""The files that Keras's own callbacks write."""

from pathlib import Path

from keras import callbacks as stock

_ATTRIBUTES = {
    stock.ModelCheckpoint: "filepath",
    stock.CSVLogger: "filename",
    stock.TensorBoard: "log_dir",
}


def output_paths(callback: object) -> dict[str, str]:
    """By the attribute that holds each."""
    names = (name for kind, name in _ATTRIBUTES.items() if isinstance(callback, kind))
    return {name: str(getattr(callback, name)) for name in names}


def move_outputs(callback: object, folder: Path) -> None:
    """Have a callback write below `folder` what it would write by a relative name."""
    for name, path in output_paths(callback).items():
        if "://" in path or Path(path).is_absolute():
            continue
        inside, root = Path(*(part for part in Path(path).parts if part != "..")), str(folder)
        if name == "filepath":  # It is a template, and its folders are made as they are needed.
            root = root.replace("{", "{{").replace("}", "}}")
        else:
            (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        setattr(callback, name, str(root / inside))
