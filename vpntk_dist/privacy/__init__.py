"""The guarantee, in the order in which to read it.

calibration, accountant            how much noise an ε needs, and what several releases cost together
noise                              the only draw of noise
ledger                             charges, budgets, and the permit and the seal of each round
register, sharing, ledger_search   which ledger a set of images is charged to, and which others it must fit
unfinished                         what was paid for, and can still be finished
custody, public_*                  what is refused before anything is spent or published
statement                          PRIVACY.md
"""
