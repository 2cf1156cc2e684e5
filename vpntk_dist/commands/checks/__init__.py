"""Commands that test vpntk from outside: `audit` for the guarantee, and `doctor` for the machine."""
