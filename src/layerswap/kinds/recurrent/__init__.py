"""Recurrent layers: `LSTM` and `LSTMCell`."""
