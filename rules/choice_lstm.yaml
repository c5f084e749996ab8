# Every LSTM gets a fifth gate that chooses between tanh and ReLU.
# yaml-language-server: $schema=rules.schema.json
version: 1
rules:
  - match: {kind: lstm}
    use: choice_lstm
    with: {straight_through: false}  # true lets the fifth gate learn
