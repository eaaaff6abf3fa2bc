//! The public messages in protobuf's standard JSON, as grpcurl prints them.

use std::sync::LazyLock;

use fleetcap_proto::v1;
use prost_reflect::{DescriptorPool, DynamicMessage};

static DESCRIPTORS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(v1::DESCRIPTORS).expect("the descriptors are made by the build"));

/// A form of the message that serde can write.
pub fn reflect<M: prost::Name>(message: &M) -> DynamicMessage {
    let descriptor = DESCRIPTORS.get_message_by_name(&M::full_name()).expect("it is a public message");
    DynamicMessage::decode(descriptor, &*message.encode_to_vec()).expect("a message fits its own descriptor")
}
