# Every kind of layer, with unchanged maths, and with the activations and sums after it in its kernel.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - use: stock_batch_norm
    fold: true
    optional: true
  - use: stock_group_norm
    fold: true
    optional: true
  - use: stock_instance_norm
    fold: true
    optional: true
  - use: stock_layer_norm
    fold: true
    optional: true
  - use: stock_rms_norm
    fold: true
    optional: true
  - use: stock_depthwise_conv
    fold: true
    optional: true
  - use: stock_ssm
    keep_cuda_kernel: true
    optional: true
  - use: stock_delta_rule
    keep_cuda_kernel: true
    optional: true
  - stock_all
