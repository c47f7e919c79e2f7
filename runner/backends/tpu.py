"""A TPU, at an address that the user gives."""

import tensorflow as tf

from runner.backends.backend import Backend
from runner.errors import ConfigError


def tpu(*, address: str | None) -> Backend:
    # Given anything else, the resolver would ask the cloud's metadata server.
    if address != "local" and not (address or "").startswith("grpc://"):
        raise ConfigError(
            "backend=tpu needs backend.address=local on a TPU VM, or "
            "backend.address=grpc://HOST:PORT. A TPU is never looked up by its name."
        )
    if address == "local" and not tf.config.list_physical_devices("TPU"):
        found = ", ".join(
            sorted({device.device_type for device in tf.config.list_physical_devices()})
        )
        raise ConfigError(
            f"backend=tpu needs a TPU, but TensorFlow found only: {found}. A TPU VM needs a "
            f"build of TensorFlow {tf.__version__} with TPU support. Otherwise use backend=auto."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=address)
    try:
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except tf.errors.OpError as error:
        cause = error.message.splitlines()[0]
        raise ConfigError(
            f"There is no usable TPU at backend.address={address}: {cause}"
        ) from error
    strategy = tf.distribute.TPUStrategy(resolver)
    return Backend(strategy, "TPU", f"{strategy.num_replicas_in_sync} TPU cores")
