"""Built-in operators by family: reference body, shape and storage rules, gradient, samples."""
