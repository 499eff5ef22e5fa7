"""`nsbox image build` makes an image from a recipe, and runs each of its steps in a sandbox."""
