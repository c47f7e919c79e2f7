"""The devices of this machine. Asking for one that is absent is an error, not a fall back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import tensorflow as tf

from runner.backends.backend import Backend
from runner.backends.cluster import place_on_node
from runner.core.constraints import Count, CountOrZero
from runner.errors import ConfigError

_LOGICAL_CPUS = 2


def auto() -> Backend:
    gpus = tf.config.get_visible_devices("GPU")
    if gpus == tf.config.list_physical_devices("GPU"):  # Otherwise a choice has been made.
        gpus = share_of(gpus, *place_on_node())
    if len(gpus) > 1:
        return _mirrored_gpus(gpus)
    return _one_gpu(gpus[0]) if gpus else cpu()


def cpu() -> Backend:
    use_gpus([])
    return Backend(tf.distribute.get_strategy(), "CPU", "CPU")


def gpu(*, device: CountOrZero) -> Backend:
    return _one_gpu(_gpus_at([device], f"backend=gpu backend.device={device}")[0])


def mirrored(*, devices: Count | list[CountOrZero] | None) -> Backend:
    present = len(tf.config.list_physical_devices("GPU"))
    indices = devices if isinstance(devices, list) else range(devices or present or _LOGICAL_CPUS)
    if not indices or len(set(indices)) < len(indices):
        raise ConfigError(
            f"backend.devices={devices} must list at least one device, and each once."
        )
    if present:
        return _mirrored_gpus(_gpus_at(indices, f"backend.devices={devices}"))
    with before_first_op():
        (host, *_) = tf.config.list_physical_devices("CPU")
        logical = [tf.config.LogicalDeviceConfiguration()] * (max(indices) + 1)
        tf.config.set_logical_device_configuration(host, logical)
    strategy = tf.distribute.MirroredStrategy(
        [f"CPU:{index}" for index in indices], tf.distribute.ReductionToOneDevice()
    )
    return Backend(strategy, "CPU", f"{len(indices)} logical CPUs")


def share_of(
    gpus: Sequence[tf.config.PhysicalDevice], index: int, count: int
) -> Sequence[tf.config.PhysicalDevice]:
    """The GPUs of one of `count` processes. If there are too few, the processes take turns."""
    if each := len(gpus) // count:
        return gpus[index * each : (index + 1) * each]
    return [gpus[index % len(gpus)]] if gpus else []


def use_first_gpu() -> None:
    """For a command that only runs a model. TensorFlow takes some memory of each GPU it sees."""
    use_gpus(tf.config.get_visible_devices("GPU")[:1])


def _one_gpu(device: tf.config.PhysicalDevice) -> Backend:
    return Backend(tf.distribute.get_strategy(), "GPU", use_gpus([device]))


def _mirrored_gpus(devices: Sequence[tf.config.PhysicalDevice]) -> Backend:
    names = use_gpus(devices)
    return Backend(tf.distribute.MirroredStrategy(), "GPU", names)


def use_gpus(devices: Sequence[tf.config.PhysicalDevice]) -> str:
    """Hide the other GPUs, let these take memory as they need it, and return their names."""
    with before_first_op():
        tf.config.set_visible_devices(list(devices), "GPU")
    for device in devices:
        with suppress(RuntimeError):  # The program that imported us has decided.
            tf.config.experimental.set_memory_growth(device, True)
    return _names(devices)


def _gpus_at(indices: Sequence[int], asked: str) -> list[tf.config.PhysicalDevice]:
    present = tf.config.list_physical_devices("GPU")
    if not present:
        raise ConfigError(
            f"{asked} needs a GPU, but TensorFlow found only the CPU. If this machine has one, "
            "check nvidia-smi and install CUDA's libraries with trialrun's extra: pip install "
            "'.[gpu]'. Otherwise use backend=cpu."
        )
    if max(indices) >= len(present):
        raise ConfigError(
            f"{asked} needs {max(indices) + 1} GPUs, but TensorFlow found {_names(present)}. "
            f"They are numbered from 0 to {len(present) - 1}."
        )
    return [present[index] for index in indices]


def _names(devices: Sequence[tf.config.PhysicalDevice]) -> str:
    details = map(tf.config.experimental.get_device_details, devices)
    counts = Counter(detail.get("device_name", "GPU") for detail in details)
    return ", ".join(f"{count} x {name}" for name, count in counts.items())


@contextmanager
def before_first_op() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(
            "This backend needs other devices than TensorFlow already uses in this process. "
            "Start a new process."
        ) from error
