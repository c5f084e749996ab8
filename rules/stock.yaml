# Batch norms, LSTMs and depthwise convolutions, with unchanged maths.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - match: {kind: batch_norm}
    use: stock_batch_norm
    optional: true
  - match: {kind: lstm}
    use: stock_lstm
    optional: true
  - match: {kind: depthwise_conv}
    use: stock_depthwise_conv
    optional: true
