"""Nets with each of CaffeOnSpark's data layers, for the 6 by 6 images of training.py."""

import re

from training import BATCH, NET

CLASS = "com.yahoo.ml.caffe."
BODY = NET[NET.index('layer {\n  name: "conv"') :]


def memory_data(phase, source, source_class, more=""):
    return f"""layer {{
      name: "input" type: "MemoryData" top: "data" top: "label" include {{ phase: {phase} }}
      source_class: "{CLASS}{source_class}"
      transform_param {{ scale: 0.004 }}
      memory_data_param {{
        source: "{source}" batch_size: {BATCH} channels: 1 height: 6 width: 6
        share_in_parallel: false {more}
      }}
    }}
    """


def cos_data(phase, source, image_type="RAW_IMAGE", transform="scale: 0.004"):
    return f"""layer {{
      name: "input" type: "CoSData" top: "data" top: "label" include {{ phase: {phase} }}
      source_class: "{CLASS}DataFrameSource"
      cos_data_param {{
        source: "{source}" batch_size: {BATCH}
        top {{
          name: "data" type: {image_type} channels: 1 height: 6 width: 6
          transform_param {{ {transform} }}
        }}
        top {{ name: "label" type: STRING channels: 1 height: 1 width: 1 }}
      }}
    }}
    """


UNSOURCED = re.sub(r'source: "\w+" ', "", memory_data("TRAIN", "none", "LMDB")).replace(
    "include { phase: TRAIN }", ""
)

STEPS = 8


def _tokens(name):
    shape = f"channels: {STEPS} sample_num_axes: 1 transpose: true"
    return f'top {{ name: "{name}" type: INT_ARRAY {shape} }}'


def caption_net(words):
    """Names each next word, from those before and the picture. The batch is as long as a sentence,
    so that a blob's shape does not tell which axis is which."""
    return f"""
    layer {{
      name: "rows" type: "CoSData" source_class: "{CLASS}DataFrameSource"
      top: "data" top: "cont" top: "words" top: "next"
      cos_data_param {{
        batch_size: {STEPS}
        top {{
          name: "data" type: ENCODED_IMAGE_WITH_DIM channels: 3 height: 3 width: 3
          out_height: 2 out_width: 2 transform_param {{ crop_size: 2 scale: 0.01 mean_value: 100 }}
        }}
        {_tokens("cont_sentence")}
        {_tokens("input_sentence")}
        {_tokens("target_sentence")}
      }}
    }}
    layer {{ name: "colour" type: "Flatten" bottom: "data" top: "colour" }}
    layer {{
      name: "vectors" type: "Embed" bottom: "words" top: "vectors"
      embed_param {{ input_dim: {words} num_output: 8 weight_filler {{ type: "gaussian" }} }}
    }}
    layer {{
      name: "memory" type: "LSTM" bottom: "vectors" bottom: "cont" bottom: "colour" top: "memory"
      recurrent_param {{ num_output: 24 weight_filler {{ type: "uniform" min: -0.1 max: 0.1 }} }}
    }}
    layer {{
      name: "scores" type: "InnerProduct" bottom: "memory" top: "scores"
      inner_product_param {{ num_output: {words} axis: 2 weight_filler {{ type: "xavier" }} }}
    }}
    layer {{
      name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "next" top: "loss"
      softmax_param {{ axis: 2 }} loss_param {{ ignore_label: -1 }}
    }}
    layer {{
      name: "best" type: "ArgMax" bottom: "scores" top: "best" argmax_param {{ axis: 2 }}
      include {{ phase: TEST stage: "speak" }}
    }}
    """
