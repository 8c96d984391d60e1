"""The built-in operators: bodies, shape and storage rules, gradients and samples."""
