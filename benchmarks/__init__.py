"""Times keras-opt beside stock Keras, TensorFlow and PyTorch."""
