"""From observations to findings. It holds the causes that are true of any HTTP/2 peer, and knows no product.

A `cause` is a row. The `engine` puts each observation to the rows, and to the detectors, which are for reasoning that
needs memory. The `store` folds their verdicts into findings. A probe only gathers `facts`; `judge` says what they mean.
"""
