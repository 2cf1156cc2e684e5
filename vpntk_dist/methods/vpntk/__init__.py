"""VP-NTK: prompts that are trained until a frozen extractor's view of their samples follows the release.

The paper releases class sums of φ(z) = ∇θ f(z) / ‖∇θ f(z)‖, for the extractor's features z and a random network f, and
trains a prompt that is added to a generator's *features*. That is `paper`; `latent` prompts a generator's input.

The `vpntk` preset adds the prompt to the *pixels*. Image i of class y is

    xᵢ = ceiling(startᵢ + contrastᵢ · (network(startᵢ, tᵢ, y) + Σ_g enlarge(promptᵢ,g)))

where the prompts are grids of 4, 8, 16… px, and no band of the spectrum may exceed what real images have. A block of
images descends together on

    L = meanᵢ [1 − cos(zᵢ, tᵢ) − cos(texturesᵢ, a_y) − pull·⟨positionsᵢ, m_y⟩]
        + Σ_v w_v Σ_y p_y·‖mean of view v in class y − released mean‖²

with a target tᵢ ~ N(μ_y, Σ) of its own for each image, and the class's mean textures a_y and positions m_y. The views
v are φ, textures, positions and wavelets. Textures are read from a second, convolutional extractor if there is one.

`rounds` says what is released, `signals` what is computed from an image, `goal` how the noisy sums are read and L,
`painting` is xᵢ, `network` the prompt network, `descent` the loop of `sample`, and `pixels` the prompt that joins them.
"""
