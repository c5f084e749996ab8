# The recurrences of Mamba, Mamba-2 and the delta rules, with unchanged maths.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - use: stock_ssm
    optional: true
  - use: stock_delta_rule
    optional: true
