"""The guarantee, in the order in which to read it.

calibration, accountant   how much noise an ε needs, and what several releases cost together
noise                     the only draw of noise
ledger                    charges, budgets, and the permit and the seal of each round
register, ledger_search   which ledger a set of images is charged to
custody, public_images    what is refused or pointed out before anything is spent
counts                    the one release that is made here: confusion counts on test images
statement                 PRIVACY.md
"""
