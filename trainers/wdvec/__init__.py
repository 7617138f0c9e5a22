"""WDVec: Fisher critics between classes and environments, on a backbone's features."""
