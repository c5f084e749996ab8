# Every BatchNorm divides by the mean absolute deviation.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - match: {kind: batch_norm}
    use: l1_norm
