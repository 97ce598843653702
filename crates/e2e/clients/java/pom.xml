<?xml version="1.0" encoding="UTF-8"?>
<!-- The Java clients, one to a profile. `make test-compat` copies each one's jars under target/. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>anabranch</groupId>
  <artifactId>java-clients</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.20</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-api</artifactId>
      <version>2.0.20</version>
    </dependency>
  </dependencies>

  <profiles>
    <profile>
      <id>java-3</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.kafka</groupId>
          <artifactId>kafka-clients</artifactId>
          <version>3.9.1</version>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>java-4</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.kafka</groupId>
          <artifactId>kafka-clients</artifactId>
          <version>4.4.0</version>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>spring</id>
      <dependencies>
        <dependency>
          <groupId>org.springframework.kafka</groupId>
          <artifactId>spring-kafka</artifactId>
          <version>4.2.0</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
