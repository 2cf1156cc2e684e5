"""What a release is, and how it is stored. It knows no method."""
