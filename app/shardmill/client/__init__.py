"""The SDK. Import its names from `shardmill`; these modules are private."""
