"""The paper's statements: bounds, the prediction, assumptions, counterparts and equivariance."""
