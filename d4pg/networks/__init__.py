"""What learners share: Keras blocks, optimisers, and the translation of a model to a graph. Private."""
