"""VP-NTK: prompts that are trained until a frozen extractor's view of their samples follows the release.

The paper releases class sums of φ(z) = ∇θ f(z) / ‖∇θ f(z)‖, for the extractor's features z and a random network f, and
trains a prompt that is added to a generator's *features*. That is `paper`.

The `vpntk` preset releases class sums of what each layer of its extractors sees, and adds a prompt of its own to each
image's *pixels*. A block of images descends together, on a canvas that doubles until it has the release's size:

    xᵢ = ceiling(startᵢ + promptᵢ)

`rounds` says what is released, `signals` what is computed from an image, and `tuning` holds the constants. `starts` and
`outline` give startᵢ, `goal` reads the noisy sums, `aims` and `loss` compare the block with them, `canvas` takes a
step, and `descent` is the loop of `sample`. `pixels` is the prompt that joins them.
"""
