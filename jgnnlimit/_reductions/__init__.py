"""How sums and maxima over neighbours are computed.

Start with `edges`, whose class `Edges` computes every reduction tile by tile. Its subclasses in `latent`, `dense`,
`sparse` and `everyone` say where the weights come from, and replace a reduction where they have a faster way.

Throughout, a target is a node that receives messages, and a source is one that sends them. A winner is the source that
attains a maximum, and a run is a stretch of consecutive sources. `-(-a // b)` is a / b rounded up.
"""
