# mypy: disable-error-code="import-not-found, import-untyped"
"""Grows trees with XGBoost. Each task has its own rows, and monsoon runs the tracker.

monsoon submit --framework xgboost --workers 2 --files train_xgboost.py -- python train_xgboost.py
"""

import os

import numpy as np
import xgboost

with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=os.environ["DMLC_TRACKER_URI"],
    dmlc_tracker_port=int(os.environ["DMLC_TRACKER_PORT"]),
    dmlc_task_id=os.environ["DMLC_TASK_ID"],
):
    rank = xgboost.collective.get_rank()
    inputs = np.random.default_rng(rank).random((1000, 4))
    data = xgboost.DMatrix(inputs, label=inputs[:, 0] - inputs[:, 1])
    model = xgboost.train({"nthread": 1}, data, num_boost_round=20)
    rows = model.get_dump(with_stats=True)[0].split("cover=")[1].split()[0]
    print(f"task {rank}: the trees saw {rows} rows; {model.eval(data)}")
    if rank == 0:
        model.save_model("model.json")
