rules:
  - match: {type: Conv2d, kind: depthwise_conv}
    use: snake.py:SnakeConv2d
    with: {frequency: 2.0}
    inherit: true  # the old layer's stride, padding, groups and weights; the default for a subclass
  - use: l1_norm
