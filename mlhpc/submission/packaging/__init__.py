"""Building submission trees and research bundles."""
