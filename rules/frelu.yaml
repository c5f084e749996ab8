# FReLU in the place of each ReLU. It needs example_inputs, for the widths.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - match: {type: ReLU}
    use: layerswap.builtin.frelu:frelu
