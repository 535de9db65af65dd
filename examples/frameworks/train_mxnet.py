# mypy: disable-error-code="import-not-found, import-untyped"
"""Fits a line on MXNet's own parameter servers. In a server or scheduler, the import serves.

monsoon submit --framework mxnet --workers 2 --files train_mxnet.py -- python train_mxnet.py
"""

import mxnet as mx

store = mx.kv.create("dist_sync")
store.set_optimizer(mx.optimizer.SGD(learning_rate=0.1, rescale_grad=1 / store.num_workers))
weights = mx.nd.zeros((4, 1))
store.init(0, weights)

mx.random.seed(store.rank)
truth = mx.nd.array([[1], [-2], [3], [-4]])
for _ in range(200):
    inputs = mx.nd.random.normal(shape=(64, 4))
    store.push(0, mx.nd.dot(inputs.T, mx.nd.dot(inputs, weights - truth)) / 64)
    store.pull(0, out=weights)
print(f"task {store.rank} of {store.num_workers}: {weights.asnumpy().flatten()}")
