"""A worker that is several processes on one host, its members, as `--processes` starts them.

Member 0, the leader, is an ordinary Worker of any kind. It alone has a session and the optimizers'
state. The members average their gradients during each backward pass, as under DDP. The leader then
takes the step, and broadcasts the weights. So they have the same weights whatever the optimizer or
the job has done to them, and a replacement has only the leader to bring up to date.

To the job, the group's batch at one place is as many consecutive batches as it has members.
"""
