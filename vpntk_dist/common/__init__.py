"""What every part needs: errors, files, public randomness, ranks and the registry."""
