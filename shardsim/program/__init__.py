"""One graph of ops and values, built by hand or traced. The only reader of jaxprs."""
