# mypy: disable-error-code="import-not-found, import-untyped"
"""Grows trees with LightGBM's data-parallel learner. Each task has its own rows.

monsoon submit --framework lightgbm --workers 2 --files train_lightgbm.py \\
    -- python train_lightgbm.py
"""

import os

import lightgbm
import numpy as np

rank = int(os.environ["MONSOON_RANK"])
inputs = np.random.default_rng(rank).random((1000, 4))
settings = {
    "objective": "binary",
    "tree_learner": "data",
    "pre_partition": True,
    "machines": os.environ["LIGHTGBM_MACHINES"],
    "num_machines": int(os.environ["LIGHTGBM_NUM_MACHINE"]),
    "local_listen_port": int(os.environ["LIGHTGBM_LOCAL_LISTEN_PORT"]),
    "num_threads": 1,
    "verbosity": -1,
}
labels = inputs[:, 0] > inputs[:, 1]
model = lightgbm.train(settings, lightgbm.Dataset(inputs, labels), num_boost_round=20)

rows = model.dump_model()["tree_info"][0]["tree_structure"]["internal_count"]
accuracy = np.mean((model.predict(inputs) > 0.5) == labels)
print(f"task {rank}: the trees saw {rows} rows; accuracy {accuracy:.3f}")
if rank == 0:
    model.save_model("model.txt")
