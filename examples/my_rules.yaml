# layerswap plan torchvision:mobilenet_v2 --rules examples/my_rules.yaml
rules:
  - match: {kind: batch_norm, name: "features.0.*"}
    use: keep
    optional: true
  - match: {kind: batch_norm}
    use: my_layers.py:l1_norm
    optional: true
  - match: {kind: depthwise_conv, stride: 1}
    use: my_layers.py:funnel
    optional: true
  - match: {kind: lstm}
    use: my_layers.py:choice_lstm
    with: {straight_through: true}
    optional: true
