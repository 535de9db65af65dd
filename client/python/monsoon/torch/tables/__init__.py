"""What lies behind the layers of ../embedding.py.

rows.py knows where a layer's rows are, and weight.py is the parameter that stands for them.
lookup.py fetches rows and pooling.py joins them to the graph. steps.py is the optimizer's side.
"""
