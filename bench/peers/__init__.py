"""The parts of against_peers.py: monsoon beside Caffe, DDP and ps-lite."""
