"""The `features` preset: no images, but feature vectors from one Gaussian for each class.

With x an image's pooled features at norm 1, and c their released mean, the rows are u = (x − c) / ‖x − c‖. The release
holds each class's Σ u, one Σ u·uᵀ over all classes, a small NTK, and a classifier on the same rows. A sample is

    u = unit(m_y + (z ⊙ exp(s_y) + δ_y)·A)        z ~ N(0, I)        AᵀA = the covariance within classes

m_y and A are read from the release with the noise filtered out. `fit` trains each class's shift δ_y and scales s_y.
"""
