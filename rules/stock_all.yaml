# Every kind of layer, with unchanged maths.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - use: stock_batch_norm
    optional: true
  - use: stock_group_norm
    optional: true
  - use: stock_instance_norm
    optional: true
  - use: stock_layer_norm
    optional: true
  - use: stock_rms_norm
    optional: true
  - use: stock_lstm
    optional: true
  - use: stock_depthwise_conv
    optional: true
  - use: stock_gru
    optional: true
  - use: stock_rnn
    optional: true
  - state_space
