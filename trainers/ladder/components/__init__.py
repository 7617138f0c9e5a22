"""The ladder on an atlas: MLPs on principal components, with convolutional residuals."""
