# Every depthwise convolution gives the larger of its centre tap and its result.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - match: {kind: depthwise_conv}
    use: funnel
