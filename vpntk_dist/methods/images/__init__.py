"""The `images` preset: a model of how each class looks, whose samples the release's classifier then steers.

An image is split into traits t (colour and texture, about 16 numbers) and a layout ℓ (its half-whitened cosine
spectrum, of norm 1). Five rounds release noisy sums, each set up from those before it, which give for class y:

    ℓ = m_y + e^d · (U·S·a + r)        (t, d, a) ~ N(μ_y, Σ_y)        r ~ N(0, R)

m_y is the class's mean layout, d the logarithm of an image's distance from it, U the leading principal directions of
all layouts, S their units, and R the covariance of what is left, which all classes share. An image is G(z, y), where G
colours standard normal noise z into (t, ℓ) and paints that. The classifier's margin g for class y then moves z once:

    z ← z + u · min(reach, softplus(margin − g) / (u·∇g))        u ∝ ∇g, with its pixel-sized part turned down

`rounds` has the shares and the constants that a release stores, `views` what is summed, `estimates` how the sums are
read, `canvas` the way between images and (t, ℓ), and `steered` the prompt. `blend` is a second prompt, for a bank of
public images.
"""
