"""The withdrawn `painter` preset. It is here so that its stored releases finish and fit, and its models sample.

Two rounds release each class's style s (mean and covariance), its mean spectrum T_y, its coarsest frequencies, and
the moments of the pixels and of four layers of ResNet-18. With z standard normal, an image is

    s = μ_y + Σ_y^½·z₁        image = impose(s, refine(warp(T_y + shapes·z₂, z₃) + gains(z₄) ⊙ field(z₅)))

`fit` trains the shapes, the gains and the refining convolutions, which all classes share, to bring Σ w_v·‖μ_v − μ̂_v‖²
down over the views v, where μ_v is a released mean with its noise filtered out and μ̂_v is the samples'.
"""
