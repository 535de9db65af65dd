# mypy: disable-error-code="import-not-found, import-untyped"
"""Fits a line with TensorFlow: by all-reduce, or on parameter servers if the job has any.

monsoon submit --framework tensorflow --workers 2 --files train_tensorflow.py \\
    -- python train_tensorflow.py
"""

import tensorflow as tf

cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
has_servers = "ps" in cluster.cluster_spec().jobs
if has_servers and cluster.task_type != "chief":
    tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id).join()

if has_servers:
    strategy = tf.distribute.ParameterServerStrategy(cluster)
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weights = tf.Variable(tf.zeros([4, 1]), aggregation=tf.VariableAggregation.MEAN)


def descend() -> None:
    inputs = tf.random.normal([64, 4])
    errors = inputs @ weights - inputs @ tf.constant([[1.0], [-2.0], [3.0], [-4.0]])
    weights.assign_sub(0.1 * tf.transpose(inputs) @ errors / 64)


step = tf.function(lambda: strategy.run(descend))
if has_servers:
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    for _ in range(200):
        coordinator.schedule(step)
    coordinator.join()
else:
    for _ in range(200):
        step()
print(f"{cluster.task_type} {cluster.task_id}: {weights.numpy().flatten()}")
