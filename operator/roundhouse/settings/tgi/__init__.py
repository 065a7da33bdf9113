"""What TGI and SageMaker variables mean."""
